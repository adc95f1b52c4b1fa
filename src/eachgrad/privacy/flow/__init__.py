"""Following the records through every operation: which of them does each element depend on?"""
