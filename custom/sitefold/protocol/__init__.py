"""Every message between the server and a site. It imports neither side, and no torch."""
