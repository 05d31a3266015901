"""Making training rows with a teacher. This optional part needs the extra `synthesis`.

`making.py` tells what kind of source it is, and makes the Data. `passages.py` reads documents, `writing.py` asks the
teacher, and `sifting.py` decides which rows are kept.
"""
