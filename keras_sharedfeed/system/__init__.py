"""All that depends on the operating system: memory, processes, sockets and cores."""
