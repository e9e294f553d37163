"""The same server on Ray Serve: a front that takes HTTP, and one replica on each GPU."""
