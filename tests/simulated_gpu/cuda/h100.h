// The limits of an H100 SXM that a launch must keep.
#pragma once

inline const int MOST_THREADS = 1024;
inline const int MOST_BLOCKS_X = 0x7fffffff;
inline const int MOST_BLOCKS_YZ = 65535;
inline const int MOST_SHARED_BYTES = 232448;
