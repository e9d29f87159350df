"""What every topic builds on: argument checks, output memory, nested containers and the runtime."""
