site_name: weightpack
site_description: Convert, edit and restore TensorFlow checkpoints, with no TensorFlow installed.

nav:
  - Start: index.md
  - Guides:
      - guides/inspecting.md
      - guides/running.md
      - guides/converting.md
      - guides/tensorflow-and-keras.md
      - guides/pytorch-and-jax.md
      - guides/porting.md
      - guides/training.md
      - guides/remote-storage.md
  - Reference:
      - reference/commands-and-api.md
      - reference/supported-files.md
      - reference/restoring.md
      - reference/optimizers.md
      - reference/limits.md
      - reference/archive-specification.md
  - benchmarks.md
  - architecture.md

theme:
  name: mkdocs
  navigation_depth: 3

# With --strict, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
