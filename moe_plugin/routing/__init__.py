"""Scores, selection and the router, with recording and replay of its routes."""
