# From the checkout: conda env create -f environment.yml
name: embkit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pip:
      - -c constraints.txt
      - -e .[lab]
