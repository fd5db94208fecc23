//! What `sortie --help` says after the commands. The manual's reference is made from it.

pub const EPILOGUE: &str = "\
To begin:
  sortie check job.sh  With a job script: find its mistakes
  sortie init          With a checkout: write a recipe, for `sortie run`

Exit status:
  0  All is well, warnings included
  1  A job did not pass, or a check found an error
  2  sortie could not do what was asked, as when a build fails

Environment:
  SORTIE_HOME           One folder for the configuration, the store and the runs
  SORTIE_SITE           The site to use in place of the detected one
  SORTIE_SITES          More profiles or folders of them, separated by colons; the first wins
  SORTIE_JOBS           Compile jobs at once [default: one for each core and 2 GiB]
  SORTIE_SLURM_TIMEOUT  Seconds that one call of Slurm may take [default: 45]
  SORTIE_SYSFS          The folder to read in place of /sys
  NO_COLOR              Switches colour off";
