"""Parameter declarations, validation and global configuration."""
