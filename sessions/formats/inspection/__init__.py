"""What a reviewer is told and shown about a hostile file: findings, inert previews and diffs."""
