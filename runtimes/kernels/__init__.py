"""Programs that the node sends into a sandbox as source, so that they work with every guest agent."""
