"""The command line, the config, and launch and supervision on Ray."""
