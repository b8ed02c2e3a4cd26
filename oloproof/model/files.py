# MOVED
from oloproof.files.tables import NoHeader, OtherHeaders, read_sheet, read_table
from oloproof.files.text import decode_text, normal_name, read_bytes, read_text
