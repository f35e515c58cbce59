"""Host code that turns a call into a program: all that does not depend on its addresses."""
