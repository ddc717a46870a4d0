"""What running a command under Prefect takes: a flow, a server, its UI, and no stored keys."""
