"""The file names of tables. Apart from the reader, so that looking for a table loads no library."""

WORKBOOK_ENDINGS = (".xlsx", ".xlsm", ".xls")
PARQUET_ENDINGS = (".parquet", ".pq")
TEXT_ENDINGS = (".csv", ".tsv")
TABLE_ENDINGS = (*TEXT_ENDINGS, *WORKBOOK_ENDINGS, *PARQUET_ENDINGS)
