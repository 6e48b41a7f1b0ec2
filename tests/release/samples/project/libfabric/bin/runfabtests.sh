unit_tests=(
	"fi_a"
	"fi_b"
	"fi_c"
	"fi_d"
)
