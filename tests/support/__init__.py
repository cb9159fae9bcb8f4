"""Real servers, clients and broker processes for the tests. Everything stays on loopback."""
