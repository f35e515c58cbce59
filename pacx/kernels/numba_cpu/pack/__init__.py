"""Compiled code that moves blocks between the caller's arrays and a thread's scratch."""
