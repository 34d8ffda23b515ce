// Command cel-go evaluates expressions with cel-go, as the reference for ksr's own interpreter.
//
// Each line of its input is {"source": …, "object": …}. Each line of its output is {"value": …} or {"error": …}.
package main

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	_ "time/tzdata"
	"unicode/utf8"

	"cel.dev/cel-go/cel"
	"cel.dev/cel-go/common/ast"
	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"
	"cel.dev/cel-go/common/types/traits"
	"cel.dev/cel-go/ext"
	"cel.dev/cel-go/parser"
	"google.golang.org/protobuf/types/known/structpb"
)

type question struct {
	Source string
	Object any
}

func main() {
	env, err := cel.NewEnv(cel.OptionalTypes(), ext.Bindings(), ext.Strings(), ext.Lists(), ext.Math(), ext.Encoders(),
		cel.Macros(parser.ExistsOneMacroNew, skippingNull("or"), skippingNull("orValue")),
		cel.Function("@unlessNull", cel.Overload("unless_null", []*cel.Type{cel.DynType}, cel.DynType,
			cel.UnaryBinding(unlessNull))))
	if err != nil {
		log.Fatal(err)
	}
	input, output := json.NewDecoder(bufio.NewReader(os.Stdin)), json.NewEncoder(os.Stdout)
	input.UseNumber()
	for {
		var asked question
		if err := input.Decode(&asked); errors.Is(err, io.EOF) {
			return
		} else if err != nil {
			log.Fatal(err)
		}
		value, err := evaluate(env, asked)
		answer := map[string]any{"value": value}
		if err != nil {
			answer = map[string]any{"error": err.Error()}
		}
		if err := output.Encode(answer); err != nil {
			log.Fatal(err)
		}
	}
}

// skippingNull gives `or` and `orValue` the one difference that ksr documents: a null takes the fallback.
func skippingNull(name string) cel.Macro {
	return cel.ReceiverMacro(name, 1, func(build cel.MacroExprFactory, target ast.Expr, args []ast.Expr) (ast.Expr, *cel.Error) {
		return build.NewMemberCall(name, build.NewCall("@unlessNull", target), args...), nil
	})
}

func unlessNull(value ref.Val) ref.Val {
	if optional, ok := value.(*types.Optional); ok && optional.HasValue() && optional.GetValue() == types.NullValue {
		return types.OptionalNone
	}
	return value
}

// evaluate does not check types, because ksr does not.
func evaluate(env *cel.Env, asked question) (any, error) {
	parsed, issues := env.Parse(asked.Source)
	if issues.Err() != nil {
		return nil, issues.Err()
	}
	program, err := env.Program(parsed)
	if err != nil {
		return nil, err
	}
	value, _, err := program.Eval(map[string]any{"object": withNumbers(asked.Object)})
	if err != nil {
		return nil, err
	}
	return stored(value)
}

// withNumbers makes whole numbers ints, as Kubernetes does.
func withNumbers(value any) any {
	switch value := value.(type) {
	case json.Number:
		if whole, err := value.Int64(); err == nil {
			return whole
		}
		number, _ := value.Float64()
		return number
	case []any:
		for i, item := range value {
			value[i] = withNumbers(item)
		}
	case map[string]any:
		for key, item := range value {
			value[key] = withNumbers(item)
		}
	}
	return value
}

// stored returns cel-go's JSON for a value, with ksr's documented additions: an integer of any size is a number, a type
// is its name, and a map's key of any type is text.
func stored(value ref.Val) (any, error) {
	switch value := value.(type) {
	case types.Int, types.Uint:
		return value.Value(), nil
	case *types.Type:
		return value.TypeName(), nil
	case types.String:
		if !utf8.ValidString(string(value)) {
			return nil, errors.New("a string is not UTF-8")
		}
	case *types.Optional:
		return stored(value.GetValue())
	case *types.Err:
		return nil, value
	case traits.Lister:
		items := []any{}
		for each := value.Iterator(); each.HasNext() == types.True; {
			item, err := stored(each.Next())
			if err != nil {
				return nil, err
			}
			items = append(items, item)
		}
		return items, nil
	case traits.Mapper:
		fields := map[string]any{}
		for each := value.Iterator(); each.HasNext() == types.True; {
			key := each.Next()
			field, err := stored(value.Get(key))
			if err != nil {
				return nil, err
			}
			fields[fmt.Sprint(key.Value())] = field
		}
		return fields, nil
	}
	native, err := value.ConvertToNative(types.JSONValueType)
	if err != nil {
		return nil, err
	}
	result := native.(*structpb.Value).AsInterface()
	// With an exponent, the reader can tell a double from an int.
	if number, ok := result.(float64); ok {
		return json.Number(fmt.Sprintf("%.17e", number)), nil
	}
	return result, nil
}
