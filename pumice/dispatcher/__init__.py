"""Turns ops into plans and plans into recorded dispatches, trusting no kernel until it has been verified."""
