"""One SQL file a question. Its first line is the description that `rollmill query` lists."""
