"""Copies of a call's inputs that keep their layout and sharing, in little memory."""
