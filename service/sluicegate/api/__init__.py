"""The HTTP face of a service. Private: the routes are the contract, not these modules."""
