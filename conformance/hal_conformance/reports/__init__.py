"""The forms that results take: on a terminal, as JUnit XML, as HTML and as Markdown."""
