"""How a source and its transforms travel to a producer process, and stay what they were."""
