"""The tier on disk: `--kv-cache-dir`. A stage holds a `FolderStore`, and only its child processes touch the disk."""
