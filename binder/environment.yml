# The environment that repo2docker builds for the lessons. postBuild adds nbkit itself.
name: nbkit
channels:
  - conda-forge
dependencies:
  # Binder's default Python is older than nbkit needs.
  - python=3.12
  # The CPU build: the default one brings gigabytes of GPU libraries that Binder cannot use.
  # This is the release that the lessons' outputs were made with.
  - pytorch-cpu=2.13
  - jupyterlab>=4
  - matplotlib-base
  - scikit-learn
  - pip
