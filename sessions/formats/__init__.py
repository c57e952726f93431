"""Archives, previews and findings: pure functions of untrusted bytes."""
