from tests.lab.history import desk

__all__ = ["desk"]
