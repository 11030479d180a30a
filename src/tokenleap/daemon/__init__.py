"""A process that runs a block draft's backbone for another, over the protocol in docs/daemon.md."""
