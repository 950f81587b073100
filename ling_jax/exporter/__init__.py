"""Exports a model for a card: its steps as a library, its weights, and a program that generates."""
