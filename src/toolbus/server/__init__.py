"""The kit for writing servers, and the transports that serve any endpoint."""
