#!/bin/sh
# Stands for a benchmark: tools/remote_test checks where it runs, and that it runs every time.
date
