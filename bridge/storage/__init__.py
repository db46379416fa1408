"""Stored problems and results. Importing this makes them pickle in their plain form.

Every such pickle names `bridge.storage.restore`, so that name must stay.
"""

from bridge.storage.forms import restore

__all__ = ["restore"]
