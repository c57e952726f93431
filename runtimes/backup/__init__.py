"""Taking and restoring backups. It runs as root, so it reads the database without Django."""

# In the data folder: where a restore unpacks, and what it leaves for the first start.
UNFINISHED_RESTORE = "restore.unfinished"
RESTORE_NOTE = "restored-v1.json"
# With PostgreSQL that note is in this table instead.
RESTORE_TABLE = "stockade_restore"
