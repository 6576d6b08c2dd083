// The Python binding. kernels.py checks dtypes and shapes and passes addresses; index ranges are checked from here.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdexcept>
#include <string>
#include <system_error>
#include <tuple>

#include "program.h"

namespace baton {
namespace {

constexpr const char* STALE_BUILD = "The native kernels were built from other sources: install the package again.";

struct PythonError {};  // one is already set

template <class... Fields> void read_all(PyObject* tuple, Fields&... fields);

template <class T> void read(PyObject* from, T& to) {
    if constexpr (std::is_class_v<T>) std::apply([&](auto&... fields) { read_all(from, fields...); }, to.fields());
    else if constexpr (std::is_pointer_v<T>) to = static_cast<T>(PyLong_AsVoidPtr(from));
    else if constexpr (std::is_floating_point_v<T>) to = T(PyFloat_AsDouble(from));
    else to = T(PyLong_AsSsize_t(from));
}
void read(PyObject* from, PyObject*& to) { to = from; }
void read(PyObject* from, Engine*& to) { to = static_cast<Engine*>(PyCapsule_GetPointer(from, "baton.engine")); }
void read(PyObject* from, Program*& to) { to = static_cast<Program*>(PyCapsule_GetPointer(from, "baton.program")); }

template <class T> void read(PyObject* from, std::vector<T>& to) {
    require(PyTuple_Check(from), "A list must be passed as a tuple.");
    to.resize(PyTuple_Size(from));
    for (size_t i = 0; i < to.size() && !PyErr_Occurred(); ++i) read(PyTuple_GetItem(from, i), to[i]);
}

template <size_t CODE = 0> void read_operation(size_t code, PyObject* fields, Operation& to) {
    if constexpr (CODE == std::variant_size_v<Operation>) require(false, STALE_BUILD);
    else if (code == CODE) read(fields, to.emplace<CODE>());
    else read_operation<CODE + 1>(code, fields, to);
}

// An operation is its number among the alternatives, and its fields.
void read(PyObject* from, Operation& to) {
    size_t code;
    PyObject* fields;
    read_all(from, code, fields);
    read_operation(code, fields, to);
}

template <class... Fields> void read_all(PyObject* tuple, Fields&... fields) {
    require(PyTuple_Check(tuple) && PyTuple_Size(tuple) == sizeof...(fields), STALE_BUILD);
    Index i = 0;
    ((read(PyTuple_GetItem(tuple, i++), fields), PyErr_Occurred() ? throw PythonError{} : void()), ...);
}

template <class Body> PyObject* guarded(Body body) {
    try {
        return body();
    } catch (const PythonError&) {
    } catch (const std::bad_alloc&) {
        PyErr_NoMemory();
    } catch (const std::system_error& error) {
        PyErr_SetString(PyExc_OSError, error.what());
    } catch (const std::exception& error) {
        PyErr_SetString(PyExc_ValueError, error.what());
    }
    return nullptr;
}

struct WithoutGil {
    PyThreadState* state = PyEval_SaveThread();
    ~WithoutGil() { PyEval_RestoreThread(state); }
};

// Reads a function's arguments from a tuple by their types, and calls it without the interpreter lock.
template <class... Arguments> PyObject* invoke(void (*function)(Arguments...), PyObject* tuple) {
    return guarded([&] {
        std::tuple<Arguments...> arguments;
        std::apply([&](auto&... fields) { read_all(tuple, fields...); }, arguments);
        {
            WithoutGil released;
            std::apply(function, std::move(arguments));
        }
        return Py_NewRef(Py_None);
    });
}

template <auto FUNCTION> PyObject* bound(PyObject*, PyObject* tuple) { return invoke(FUNCTION, tuple); }

using Call = Team::Call;

void pack(Engine* e, Source source, Matrix matrix) {
    Call call(e->team, Call::LOADING);
    e->ops.pack(e->team, source, matrix);
}

void embed(Engine* e, Matrix table, const int64_t* tokens, Index count, float* out) {
    check_indices(tokens, count, table.outputs, "A token is outside the vocabulary.");
    e->ops.embed(table, tokens, count, out);
}

void matmul(Engine* e, const float* x, Index rows, Matrix matrix, float* out) {
    Call call(e->team, Call::OPERATION);
    e->ops.matmul(e->team, {{x, rows, &matrix, out}}, false);
}

void experts(Engine* e, const float* router_input, const float* x, Index rows, Mixture mixture, const int32_t* slots,
             float* out) {
    mixture.chosen.check(slots, rows);
    Call call(e->team, Call::OPERATION);
    mixture.run(*e, router_input, x, rows, slots, Rows{}, out);
}

void sigmoid_gate(Engine* e, float* x, const float* gates, Index rows, Index width, Index gate_width) {
    Call call(e->team, Call::OPERATION);
    e->ops.sigmoid_gate(e->team, x, gates, rows, width, gate_width);
}

void joint_squares(Engine* e, const float* qkv, Index rows, JointNorm norm, Index ranks, float* squares) {
    Call call(e->team, Call::OPERATION);
    e->ops.joint_squares(e->team, qkv, rows, norm, ranks, squares);
}

void joint_norm(Engine* e, float* qkv, Index rows, JointNorm norm, const float* squares, float eps) {
    Call call(e->team, Call::OPERATION);
    e->ops.joint_norm(e->team, qkv, rows, norm, squares, eps);
}

void rms_norm(Engine* e, float* hidden, const float* delta, Index rows, Index size, const float* weight, float eps,
              float* out) {
    Call call(e->team, Call::OPERATION);
    e->ops.rms_norm(e->team, hidden, delta, rows, size, weight, eps, out);
}

void rope_write(Engine* e, const float* qkv, Index heads, Rope rope, Pool pool, Index layer, Batch batch, float* queries) {
    require(0 <= layer && layer < pool.layers, "The layer is outside the pool.");
    check_writes(batch, rope.reach(), pool);
    Call call(e->team, Call::OPERATION);
    e->ops.rope_write(e->team, qkv, heads, rope, pool, layer, batch, queries);
}

void attention(Engine* e, const float* queries, AttentionShape shape, Pool pool, Index layer, Batch batch, float* out) {
    require(0 <= layer && layer < pool.layers, "The layer is outside the pool.");
    check_reads(batch, pool);
    Call call(e->team, Call::OPERATION);
    e->ops.attention(e->team, queries, shape, pool, layer, batch, Rows{}, out);
}

void short_conv(Engine* e, const float* x, Convolution convolution, Batch batch, float* out) {
    check_snapshots(batch, convolution.ring);
    Call call(e->team, Call::OPERATION);
    e->ops.short_conv(e->team, x, convolution, batch, out);
}

void recur(Engine* e, const float* x, const float* controls, Recurrence recurrence, Batch batch, float* out) {
    check_recurrence(batch, recurrence);
    Call call(e->team, Call::OPERATION);
    e->ops.recur(e->team, x, controls, recurrence, batch, out);
}

void gated_norm(Engine* e, float* x, const float* gates, Index rows, GatedNormShape norm) {
    Call call(e->team, Call::OPERATION);
    e->ops.gated_norm(e->team, x, gates, rows, norm);
}

void write_rows(Engine* e, RowWriter writer, Batch batch, const float* x) {
    writer.check(batch);
    Call call(e->team, Call::OPERATION);
    writer.run(*e, batch, x);
}

void choose_tokens(Engine* e, Indexer indexer, Batch batch, const float* head_weights, const float* queries) {
    indexer.check(batch);
    Call call(e->team, Call::OPERATION);
    indexer.run(*e, batch, head_weights, queries);
}

void latent_attention(Engine* e, LatentHeads heads, Batch batch, const float* queries, float* out) {
    heads.check(batch);
    Call call(e->team, Call::OPERATION);
    heads.run(*e, batch, queries, Rows{}, out);
}

// Runs on the caller's thread alone, so it need not wait for a step or for a turn.
void copy_piece(Engine* e, Pool pool, Piece piece, int into_pool) {
    check_indices(piece.slots, piece.count, pool.blocks * pool.page, "A slot is outside the pool.");
    e->ops.copy_piece(pool, piece, into_pool);
}

void run_program(Engine* e, Program* program, float* hidden, std::vector<Batch> batches, Rows keep) {
    program->run(*e, hidden, batches, keep);
}

// The benchmark's two limits. Each task of the first does 12 vector multiply-adds a round.
void multiply_adds(Engine* e, Index tasks, Index rounds) {
    Call call(e->team, Call::OPERATION);
    e->team.run(tasks, [&](Index) { e->ops.multiply_adds(rounds); });
}

void read_memory(Engine* e, const char* data, Index bytes) {
    constexpr Index RUN = 1 << 18;
    Call call(e->team, Call::OPERATION);
    e->team.run(bytes / RUN, [&](Index task) {
        for (const char *line = data + task * RUN, *end = line + RUN; line < end; line += 64) {
            __builtin_prefetch(line + 4096, 0, 2);
            (void)*static_cast<const volatile char*>(line);
        }
    });
}

PyObject* isas(PyObject*, PyObject*) {
    PyObject* lanes = PyDict_New();
    for (const Ops* ops : supported_isas()) {
        PyObject* count = lanes ? PyLong_FromSsize_t(ops->lanes) : nullptr;
        if (!count || PyDict_SetItemString(lanes, ops->name, count) < 0) Py_CLEAR(lanes);
        Py_XDECREF(count);
    }
    return lanes;
}

PyObject* packed_size(PyObject*, PyObject* tuple) {
    return guarded([&] {
        Engine* e;
        Matrix m;
        read_all(tuple, e, m);
        const Index lanes = e->ops.lanes, panels = m.panels(lanes);
        const Index weights = panels * m.panel_bytes(lanes), bias = panels * 2 * lanes * sizeof(float);
        return Py_BuildValue("nn", weights, bias);
    });
}

PyObject* new_engine(PyObject*, PyObject* tuple) {
    const char *isa, *path;
    int threads, slot, urgent;
    if (!PyArg_ParseTuple(tuple, "sizip", &isa, &threads, &path, &slot, &urgent)) return nullptr;
    return guarded([&] {
        require(1 <= threads && threads <= 1024, "The native kernels take from 1 to 1024 threads.");
        for (const Ops* ops : supported_isas()) {
            if (std::string(isa) != ops->name) continue;
            auto* engine = new Engine(*ops, threads, path ? std::make_unique<Turns>(path, slot, urgent) : nullptr);
            return PyCapsule_New(engine, "baton.engine", [](PyObject* capsule) {
                delete static_cast<Engine*>(PyCapsule_GetPointer(capsule, "baton.engine"));
            });
        }
        throw std::invalid_argument("This processor cannot run that instruction set.");
    });
}

PyObject* new_program(PyObject*, PyObject* tuple) {
    return guarded([&] {
        auto program = std::make_unique<Program>();
        read(tuple, *program);
        return PyCapsule_New(program.release(), "baton.program", [](PyObject* capsule) {
            delete static_cast<Program*>(PyCapsule_GetPointer(capsule, "baton.program"));
        });
    });
}

PyMethodDef methods[] = {
    {"isas", isas, METH_NOARGS, nullptr},
    {"new_engine", new_engine, METH_VARARGS, nullptr},
    {"packed_size", packed_size, METH_VARARGS, nullptr},
    {"pack", bound<pack>, METH_VARARGS, nullptr},
    {"embed", bound<embed>, METH_VARARGS, nullptr},
    {"matmul", bound<matmul>, METH_VARARGS, nullptr},
    {"experts", bound<experts>, METH_VARARGS, nullptr},
    {"sigmoid_gate", bound<sigmoid_gate>, METH_VARARGS, nullptr},
    {"joint_squares", bound<joint_squares>, METH_VARARGS, nullptr},
    {"joint_norm", bound<joint_norm>, METH_VARARGS, nullptr},
    {"rms_norm", bound<rms_norm>, METH_VARARGS, nullptr},
    {"rope_write", bound<rope_write>, METH_VARARGS, nullptr},
    {"attention", bound<attention>, METH_VARARGS, nullptr},
    {"short_conv", bound<short_conv>, METH_VARARGS, nullptr},
    {"recur", bound<recur>, METH_VARARGS, nullptr},
    {"gated_norm", bound<gated_norm>, METH_VARARGS, nullptr},
    {"write_rows", bound<write_rows>, METH_VARARGS, nullptr},
    {"choose_tokens", bound<choose_tokens>, METH_VARARGS, nullptr},
    {"latent_attention", bound<latent_attention>, METH_VARARGS, nullptr},
    {"copy_piece", bound<copy_piece>, METH_VARARGS, nullptr},
    {"new_program", new_program, METH_VARARGS, nullptr},
    {"run_program", bound<run_program>, METH_VARARGS, nullptr},
    {"multiply_adds", bound<multiply_adds>, METH_VARARGS, nullptr},
    {"read_memory", bound<read_memory>, METH_VARARGS, nullptr},
    {},
};

PyModuleDef module_definition = {PyModuleDef_HEAD_INIT, "_native", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace baton

PyMODINIT_FUNC PyInit__native() { return PyModule_Create(&baton::module_definition); }
