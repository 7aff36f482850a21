site_name: weightpack
site_description: Inspect, convert, restore and port TensorFlow models, with no TensorFlow installed.

nav:
  - Start: index.md
  - Look inside:
      - guides/inspecting.md
      - guides/running.md
  - Convert and share:
      - guides/converting.md
      - guides/remote-storage.md
      - reference/supported-files.md
  - Restore:
      - guides/tensorflow-and-keras.md
      - guides/pytorch-and-jax.md
      - reference/restoring.md
  - Port:
      - guides/porting.md
      - reference/supported-ops.md
  - Save and resume:
      - guides/training.md
      - reference/optimizers.md
  - Reference:
      - reference/commands-and-api.md
      - reference/limits.md
      - reference/archive-specification.md
      - benchmarks.md
      - architecture.md

exclude_docs: "*.py"

theme:
  name: mkdocs
  navigation_depth: 3

# With --strict, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
