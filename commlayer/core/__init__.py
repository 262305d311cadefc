"""The Communicator and what it rests on: argument checks, routes, work handles, settings, the registry."""
