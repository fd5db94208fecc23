//! What `sortie --help` says after the commands. The manual's reference is made from it.

pub const EPILOGUE: &str = "\
To begin:
  sortie check job.sh  With a job script: find its mistakes
  sortie init          With a checkout: write a recipe to run

Exit status:
  0  All is well, warnings included
  1  A job did not pass, or a check found an error
  2  sortie could not do what was asked, as when a build fails

Environment:
  SORTIE_HOME           One folder for configuration, store and runs
  SORTIE_SITE           The site, in place of the detected one
  SORTIE_SITES          More profiles or their folders, as in PATH
  SORTIE_JOBS           Compile jobs [default: one a core and 2 GiB]
  SORTIE_TRACE          How builds are traced: listener, ptrace or off
  SORTIE_SLURM_TIMEOUT  Seconds for one call of Slurm [default: 45]
  SORTIE_SYSFS          The folder to read in place of /sys
  NO_COLOR              Switches colour off";
