"""The numbers that parquet.thrift gives to page types, encodings, codecs and the fields of its structs."""

DATA_PAGE, DICTIONARY_PAGE, DATA_PAGE_V2 = 0, 2, 3
PLAIN, RLE, RLE_DICTIONARY = 0, 3, 8
REPEATED = 2
CODECS = {0: "uncompressed", 1: "snappy", 2: "gzip", 4: "brotli", 6: "zstd", 7: "lz4"}

# FileMetaData
SCHEMA, FILE_ROWS, ROW_GROUPS, KEY_VALUES, CREATED_BY, COLUMN_ORDERS, ENCRYPTION, SIGNING_KEY = range(2, 10)
# SchemaElement
LEAF_TYPE, REPETITION, NAME, CHILDREN = 1, 3, 4, 5
# RowGroup
COLUMNS, GROUP_RAW_SIZE, GROUP_ROWS, GROUP_SIZE = 1, 2, 3, 6
# ColumnChunk
FILE_OFFSET, METADATA = 2, 3
# ColumnMetaData
TYPE, ENCODINGS, PATH, CODEC, VALUES, RAW_SIZE, SIZE, DATA_OFFSET, DICTIONARY_OFFSET = *range(1, 8), 9, 11
# PageHeader
PAGE_TYPE, PAGE_RAW_SIZE, PAGE_SIZE, PAGE_CRC, DATA_HEADER, DICTIONARY_HEADER, DATA_HEADER_V2 = 1, 2, 3, 4, 5, 7, 8
# The header of each type of page
PAGE_VALUES, PAGE_ENCODING, PAGE_ENCODING_V2 = 1, 2, 4
