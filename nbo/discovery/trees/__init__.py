"""Readable decision trees, grown on bin codes: CART, CHAID, exhaustive CHAID and QUEST."""
