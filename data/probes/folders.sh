#!/bin/bash
# folders.sh FOLDER...: writes a file in each. It prints what probe.h describes.
for folder; do
    if ! said=$(mktemp "$folder/.partial-doctor.XXXXXX" 2>&1) ||
        ! { echo probe >"$said" && rm "$said"; }; then
        echo "probe|host=$(uname -n)|error=cannot write in $folder: $said"
        exit 1
    fi
done
echo "probe|host=$(uname -n)|done=1"
