project:
  output-dir: _site

website:
  title: "ssl_nb"
  site-url: "/"
  description: "Semi-supervised learning for fastai: a few labels and many unlabelled images or texts in, a better classifier out"
  repo-branch: main
  repo-url: ""

format-links:
  - html
  - format: commonmark
    text: Markdown
