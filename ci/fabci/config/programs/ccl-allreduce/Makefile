ccl_allreduce: ccl_allreduce.cpp
	$(CXX) -std=c++17 -O1 -I"$(CCL_ROOT)/include" -o $@ $< \
		-L"$(CCL_ROOT)/lib" -Wl,-rpath-link,"$(CCL_ROOT)/lib" -lccl
