# shellcheck shell=bash
# Runs $SORTIE_COMMAND under the tool in its arguments, which may hide the program's exit status
# or read its words again as shell code. The tool starts this file again, with no arguments.
trap : INT TERM USR1 USR2
if (($# == 0)); then
    echo "running $$" >>"$SORTIE_STATUSES"
    (eval "unset SORTIE_COMMAND SORTIE_STATUSES; exec $SORTIE_COMMAND")
    status=$?
    echo "$status" >>"$SORTIE_STATUSES"
    exit "$status"
fi
export SORTIE_STATUSES=$PWD/profile/.statuses.$HOSTNAME.$$
echo unstarted >"$SORTIE_STATUSES"
"$@" "$BASH" "$0"
status=$?
# A tool may stop measuring, and leave the program running.
while read -r _ pid < <(tail -n 1 "$SORTIE_STATUSES") && kill -0 "$pid" 2>/dev/null; do
    sleep 1
done
read -r last _ < <(tail -n 1 "$SORTIE_STATUSES")
failed=$(grep -m 1 '^[1-9]' "$SORTIE_STATUSES")
rm -f "$SORTIE_STATUSES"
if [[ -z $failed && $last != 0 ]]; then
    echo "sortie: the program did not run to its end under the profiler" >&2
    exit $((status ? status : 1))
fi
exit "${failed:-$status}"
