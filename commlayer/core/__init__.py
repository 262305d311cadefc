"""The Communicator and its parts: argument checks, routes, work handles, settings and the registry of adapters."""
