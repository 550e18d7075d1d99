"""Mutation testing. The Makefile describes `make mutants`."""
