- id: sortie-check
  name: sortie check
  description: Finds what will go wrong with Slurm job scripts. Needs `sortie` on the PATH.
  entry: sortie check
  language: system
  files: '\.(slurm|sbatch|sl|job|sh|bash)$'
  types: [text]
