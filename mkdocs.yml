site_name: evenfeed
site_description: A data loader for training on many GPUs
strict: true
# Pages are then plain files, which a browser can open without a server.
use_directory_urls: false

nav:
  - Start:
      - index.md
      - concepts.md
  - Frameworks:
      - pytorch.md
      - hugging-face.md
      - jax.md
  - Guides:
      - data.md
      - formats.md
      - batching.md
      - resuming.md
      - performance.md
      - troubleshooting.md
  - Recipes:
      - language-models.md
      - images.md
      - multimodal.md
      - robots.md
  - Look up:
      - reference.md
      - benchmarks.md
      - architecture.md
      - upgrading.md

# With `strict`, each of these warnings fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  # Web fonts would come from another site.
  font: false
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - search.highlight

extra_css:
  - site.css

plugins:
  - search

hooks:
  - tools/example_pages.py

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
