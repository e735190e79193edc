"""Files that are read in place. pyarrow is imported only when one of these sources is built."""
