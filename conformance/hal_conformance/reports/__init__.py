"""The forms that results take: JUnit XML, HTML and Markdown."""
