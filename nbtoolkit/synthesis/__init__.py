"""Making training rows with a teacher. This optional part needs the extra `synthesis`.

`sources.py` tells what kind of source it is, and `passages.py` reads documents. `writing.py` asks the teacher,
`sifting.py` decides which rows are kept, and `making.py` makes the Data.
"""
