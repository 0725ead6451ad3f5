"""The stages that the commands run: train, detect, evaluate, export and compare."""
